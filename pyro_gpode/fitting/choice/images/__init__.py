"""The contest of images: their codes, the field and the process noise.

Many sequences kept back show which is best. One film's few origins leave that to luck, so a film
gets a pool. It may import `fitting.images` and the rest of `choice`.
"""
