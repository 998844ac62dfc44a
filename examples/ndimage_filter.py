"""A filter that torch lacks, on a torch batch: cupyx.scipy.ndimage on a GPU, and SciPy's without one."""

import torch

import dlbridge as db

if torch.cuda.is_available():
    from cupyx.scipy import ndimage

    DEVICE, FRAMEWORK = "cuda", "cupy"
else:
    from scipy import ndimage

    DEVICE, FRAMEWORK = "cpu", "numpy"

median_filter = db.wrap(ndimage.median_filter, FRAMEWORK)


def main():
    images = torch.full((8, 3, 64, 64), 0.5, device=DEVICE)
    images[..., 4::8, 4::8] = 1  # hot pixels
    cleaned = median_filter(images, size=(1, 1, 3, 3))
    print(f"a {type(cleaned).__name__} on {cleaned.device}, filtered by {ndimage.__name__}")
    print(f"hot pixels: {int((images == 1).sum())} before, {int((cleaned == 1).sum())} after")


if __name__ == "__main__":
    main()
