"""A custom CUDA kernel as a trainable torch layer: a leaky ReLU that learns its slope. Needs a GPU."""

import torch

import dlbridge as db

SOURCE = """
__global__ void forward(const float* x, const float* slope, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] > 0 ? x[i] : *slope * x[i];
}

__global__ void backward(const float* grad, const float* x, const float* slope,
                         float* dx, float* dslope, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    dx[i] = x[i] > 0 ? grad[i] : *slope * grad[i];
    if (x[i] <= 0) atomicAdd(dslope, grad[i] * x[i]);
}
"""
forward_kernel, backward_kernel = db.kernel(SOURCE, "forward"), db.kernel(SOURCE, "backward")
BLOCK = 256


def forward(x, slope):
    y, n = db.empty_like(x), x.numel()
    forward_kernel[-(-n // BLOCK), BLOCK](x, slope, y, n)
    return y


def backward(grad, x, slope):
    dx, dslope, n = db.empty_like(x), db.zeros_like(slope), x.numel()
    backward_kernel[-(-n // BLOCK), BLOCK](grad, x, slope, dx, dslope, n)
    return dx, dslope


leaky_relu = db.wrap(forward, "torch", backward)


class LearnedLeakyReLU(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return leaky_relu(x.contiguous(), self.slope)


def main():
    x = torch.linspace(-2, 2, 1000, device="cuda")
    target = torch.nn.functional.leaky_relu(x, 0.3)
    layer = LearnedLeakyReLU().cuda()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(layer(x), target).backward()
        optimizer.step()
    print(f"learned slope: {layer.slope.item():.3f} (the target's is 0.300)")


if __name__ == "__main__":
    main()
