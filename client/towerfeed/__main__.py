"""`python -m towerfeed` is the `towerfeed` command."""

from towerfeed._cli import main

main()
