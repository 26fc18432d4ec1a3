import os
import re
import tempfile

from tests import processes, shards


def test_the_readmes_program_runs(tf, tmp_path):
    example = tf.train.Example()
    example.features.feature["image"].bytes_list.value.append(tf.io.encode_jpeg(tf.zeros([9, 7, 3], tf.uint8)).numpy())
    example.features.feature["label"].int64_list.value.append(3)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train-0").write_bytes(shards.encode([example.SerializeToString()] * 300))
    program = re.search(r"```python\n(.*?)```", (processes.ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "train.py").write_text(program + "print(images.shape, labels[0], batch.count, state['step'])\n")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        with processes.python("train.py", cwd=tmp_path, env={"TMPDIR": scratch}) as run:
            assert run.stdout.read() == "(256, 224, 224, 3) 3 44 4\n"
        assert not os.listdir(scratch)
