"""Trains with PyTorch's DistributedDataParallel. The trainers load neither TensorFlow nor Ray.

    torchrun --nproc-per-node 2 examples/torch_ddp.py TABLE

TABLE is CSV files with a header line, in which the last column is predicted from the others. Set the TOWERFEED_ADDRESS
and TOWERFEED_TOKEN that `towerfeed serve` prints. Any number of processes ends with the same weights.
"""

import os
import sys

import numpy as np
import torch

import towerfeed

BATCH_SIZE, EPOCHS, LEARNING_RATE = 32, 3, 0.1


def parse(line: bytes) -> tuple[np.ndarray, np.ndarray]:
    *features, target = map(np.float32, line.split(b","))
    return np.array(features), np.array(target)


def main(table: str) -> None:
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    pipeline = towerfeed.read_lines(table, skip_header_lines=1).shuffle().map(parse, numpy=True).batch(BATCH_SIZE)
    with towerfeed.connect() as service, service.feed(pipeline, job="table", epochs=EPOCHS) as feed:
        linear = torch.nn.Linear(feed.element_spec[0].shape[1], 1, bias=False, device=device)
        torch.nn.init.zeros_(linear.weight)
        model = torch.nn.parallel.DistributedDataParallel(linear)
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
        dataset = towerfeed.torch.FeedDataset(feed, device)
        for _ in range(EPOCHS):
            for batch in dataset:
                features, targets = batch.data
                errors = (model(features)[:, 0] - targets) ** 2
                # DDP takes the mean over the ranks, so this makes the mean over the step's real examples.
                loss = (errors * batch.mask).sum() * torch.distributed.get_world_size() / batch.count
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    if torch.distributed.get_rank() == 0:
        print(f"Weights: {linear.weight[0].tolist()}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
