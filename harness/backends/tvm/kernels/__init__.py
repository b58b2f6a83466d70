"""Graph rewrites and CPU kernels for TVM, which ships no CPU schedules.

A model passes through four stages. `graph` rewrites the Relax graph to use the operators in `operators`, and fuses it
into TIR functions. `lowering` gives each function its loops, using `direct`, `winograd` or `grouped` for convolutions,
`batched` for products of two activations, `rows` for softmax and layer norm, and `transposes` or `loops` for the rest.
`weights` can then turn large constants into arguments. Last, `memory` assigns the intermediate tensors to buffers.

The modules share these terms. A "pixel" is a position along all axes of a channels-last tensor except the channels. A
"tap" is a position in a convolution's window. The "depth" is the reduction dimension of a product (K in a GEMM). A
"tile" is the part of a result that is accumulated in vector registers. A "panel" is a strip of output channels as wide
as a tile, or the weights for those channels. The "epilogue" is the elementwise work that is fused after a product. A
"task" is an iteration of a parallel loop.

This package imports nothing from the rest of torchderby.
"""
