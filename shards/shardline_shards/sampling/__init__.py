"""From logits to tokens and logprobs, for a whole batch at once and without waiting for the device.

On a CPU, a row's result does not depend on its neighbours or on the thread count, because:

- a stage touches only the rows that ask for it;
- elementwise work is the four exactly rounded operations, which give the same bits in torch's
  vector loops and in their scalar tails;
- exponentials and logarithms come from softmax and log_softmax, which work row by row;
- a sum over the vocabulary goes group by group, where a plain one would be shared among threads;
- selection has one right answer, ties included.

On a GPU torch orders its sums by the shape of the batch, so their rounding may differ.
"""
