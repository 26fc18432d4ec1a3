import re

from tests import processes


def output(*arguments):
    with processes.python(*arguments) as run:
        said = run.stdout.read()
        assert run.wait() == 0, said
    return said


def test_the_demo_counts_every_example():
    said = output("-m", "towerfeed", "demo")
    assert re.findall(r"Rank \d: (\d+) steps", said) == ["126", "126"]
    losses = re.findall(r"all 4,001 examples arrived exactly once\. Mean loss (\S+)\.", said)
    assert float(losses[1]) < float(losses[0]) / 2
    assert "examples/s" in said


def test_mnist_is_learnt(corpus):
    said = output("examples/train_mnist.py", corpus / "mnist")
    assert "All 800 examples arrived exactly once" in said
    assert float(re.search(r"Accuracy on 200 held-out digits: ([\d.]+)%", said)[1]) >= 80
