"""A small classifier trained with dlbridge's ops, beside the same one in plain torch."""

import torch

import dlbridge as db

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def loss_by_dlbridge(x, labels, w1, b1, w2, b2):
    hidden = db.relu(db.add(db.matmul(x, w1), b1))
    return db.cross_entropy(db.add(db.matmul(hidden, w2), b2), labels)


def loss_by_torch(x, labels, w1, b1, w2, b2):
    return torch.nn.functional.cross_entropy(torch.relu(x @ w1 + b1) @ w2 + b2, labels)


def train(loss_of, steps=50):
    torch.manual_seed(0)
    labels = torch.randint(4, (256,), device=DEVICE)
    x = torch.randn(4, 10, device=DEVICE)[labels] + torch.randn(256, 10, device=DEVICE)
    shapes = [(10, 32), (32,), (32, 4), (4,)]
    parameters = [(0.1 * torch.randn(shape, device=DEVICE)).requires_grad_() for shape in shapes]
    optimizer = torch.optim.SGD(parameters, lr=0.2)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(x, labels, *parameters)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    ours, theirs = train(loss_by_dlbridge), train(loss_by_torch)
    for step in range(0, len(ours), 7):
        print(f"step {step:2}: dlbridge {ours[step]:.5f}, torch {theirs[step]:.5f}")


if __name__ == "__main__":
    main()
