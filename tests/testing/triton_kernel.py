"""An MXFP8 by MXFP4 matmul in Triton, into which one mistake at a time can be planted.

`TRITON_INTERPRET=1 python triton_kernel.py IN OUT MISTAKE...` runs it on a CPU, for each set of
operands in the file IN. A's scales are plain; B's are in NVIDIA's tiles of 128 x 4.
"""

import sys

import torch
import triton
import triton.language as tl

TILE, TILE_K = 64, 128


@triton.jit
def blocked(row, block, blocks):
    tile = (row // 128) * (blocks // 4) + block // 4
    return tile * 512 + 16 * (row % 32) + 4 * (row // 32 % 4) + block % 4


@triton.jit
def matmul(
    a_ptr, a_scales, b_ptr, b_scales, alpha_ptr, out_ptr, M, N, K,
    TILE: tl.constexpr, TILE_K: tl.constexpr, MISTAKE: tl.constexpr,
):  # fmt: skip
    m = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    n = tl.program_id(1) * TILE + tl.arange(0, TILE)
    blocks, total = K // 32, tl.zeros((TILE, TILE), tl.float32)
    for step in range(K // TILE_K if MISTAKE == "tail" else tl.cdiv(K, TILE_K)):
        k = (step * TILE_K + tl.arange(0, TILE_K))[None, :]
        pair = (step * (TILE_K // 2) + tl.arange(0, TILE_K // 2))[:, None]
        block = (step * (TILE_K // 32) + tl.arange(0, TILE_K // 32))[None, :]

        a = tl.load(a_ptr + (k * M + m if MISTAKE == "strides" else m * K + k), k < K, 0)
        b = tl.load(b_ptr + n[None, :] * (K // 2) + pair, pair < K // 2, 0)
        if MISTAKE == "nibbles":
            b = (b >> 4) | (b << 4)
        if MISTAKE == "flush":
            b = tl.where(b & 0x06 == 0, 0, b & 0x0F) | tl.where(b & 0x60 == 0, 0, b & 0xF0)

        padded = tl.cdiv(blocks, 4) * 4
        a_at, b_at = m * blocks + block, blocked(n[:, None], block, padded)
        if MISTAKE == "a as blocked":
            a_at = blocked(m, block, padded)
        if MISTAKE == "b as plain":
            b_at = n[:, None] * padded + block
        if MISTAKE == "next block":
            a_at += 1
        if MISTAKE == "lane":
            a_at = (m // 32 * 32 + m % 16) * blocks + block
        if MISTAKE == "byte":
            b_at = b_at // 4 * 4
        a_scale = tl.load(a_scales + a_at, (block < blocks) & (a_at < M * blocks), 0)
        b_scale = tl.load(b_scales + b_at, block < blocks, 0)
        if MISTAKE == "bias":
            a_scale += 1
        total = tl.dot_scaled(a, a_scale, "e4m3", b.to(tl.uint8), b_scale, "e2m1", total)

    if MISTAKE == "divide":
        total /= tl.load(alpha_ptr)
    elif MISTAKE != "no alpha":
        total *= tl.load(alpha_ptr)
    at = n[None, :] * M + m if MISTAKE == "store" else m * N + n[None, :]
    inside = n[None, :] % 32 < 24 if MISTAKE == "mask" else n[None, :] < N
    tl.store(out_ptr + at, total.to(out_ptr.dtype.element_ty), inside)


def run(a, a_scales, b, b_scales, alpha, dtype, mistake):
    (m, k), n = a.shape, len(b)
    out = torch.zeros((m, n), dtype=dtype)
    parts = (x.view(torch.uint8) for x in (a, a_scales, b, b_scales))
    matmul[m // TILE, n // TILE](*parts, alpha, out, m, n, k, TILE, TILE_K, mistake)
    return out


if __name__ == "__main__":
    source, destination, *mistakes = sys.argv[1:]
    cases = torch.load(source, weights_only=True)
    torch.save([{m: run(*case, m) for m in mistakes} for case in cases], destination)
