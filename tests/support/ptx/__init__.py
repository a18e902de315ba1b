"""Running compiled kernels on a CPU, by executing their PTX with NumPy.

The Pallas interpreter runs a kernel's jaxpr. This runs what Mosaic GPU and LLVM made of it.
`docs/compatibility.md` says what that does and does not prove.

| module | job |
|---|---|
| `compiling` | compile one kernel for a card, and read its PTX, grid and ptxas report |
| `parsing`, `threads`, `arithmetic`, `memory` | execute PTX |
| `emulation` | run a JAX program with its kernels executed that way |
| `checks`, `cases` | ops against float64, and which of them each card gets |
| `random_formulas` | seeded formulas over all that kernels accept |
| `large_calls`, `occupancy` | how full the machine code keeps an H100 |
| `jobs` | what the tests start, in one process for each card |
"""
