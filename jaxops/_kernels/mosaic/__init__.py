"""Running a `Kernel` through Mosaic GPU. Its modules, in order:

1. `arranging` reshapes the kernel, through `flat` if it is elementwise.
2. `tiling` deals its rows out to threads and blocks, from the costs that `phases` estimates.
3. `launch` calls Mosaic, which traces `block`. That is written with `layouts` and `primitives`.
4. `partial_sums` adds up what the blocks have summed.
"""
