"""Version 1 of the messages. protos/generate.sh writes the stubs in this folder."""
