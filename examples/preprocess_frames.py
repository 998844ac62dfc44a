"""Pitched uint8 NHWC frames, as a video decoder leaves them, to normalised float16 NCHW in one kernel."""

import numpy as np
import torch

import dlbridge as db

MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)


@db.fuse
def normalize(pixels, mean, std):
    return db.copy(db.astype((pixels / 255 - mean) / std, "float16"), layout="C")


def preprocess(surface, width, mean, std):
    """`surface` is (frames, height, pitch) bytes. Each step before `normalize` is a view."""
    frames, height, _ = surface.shape
    pixels = db.from_dlpack(surface)[:, :, : width * 3].reshape(frames, height, width, 3)
    return db.to_torch(normalize(db.permute_dims(pixels, (0, 3, 1, 2)), mean, std))


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    surface = torch.randint(256, (4, 270, 1536), dtype=torch.uint8, device=device)
    mean, std = (db.to_torch(values, device=device, copy=None) for values in (MEAN, STD))
    with db.trace() as events:
        batch = preprocess(surface, 480, mean, std)
    print(events)
    print(f"{batch.dtype} {tuple(batch.shape)} on {batch.device}, contiguous: {batch.is_contiguous()}")


if __name__ == "__main__":
    main()
