"""Tensor parallelism: neighbouring ranks each have a part of every large layer, and run the same batches.

plan.py            which layers are split, and how
layers.py          splitting them with torch's `parallelize_module`
random_numbers.py  dropout between the split layers
comparison.py      a check that a split block computes what the unsplit one does
gradients.py       the gradients of the weights that are not split
vocabulary.py      a language model's head, without gathering its logits
"""
