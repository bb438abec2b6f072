"""From logits to tokens and logprobs, for a whole batch at once and without waiting for the device.

On the `cpu` and `cuda` backends a row's result does not depend on its neighbours, and on `cpu` not
on the thread count or the processor either, because:

- a stage touches only the rows that ask for it;
- torch's elementwise work is the four exactly rounded operations, each in a call of its own;
- exponentials, logarithms and sums come from the backend's reductions, which work row by row;
- selection has one right answer, ties included.
"""
