"""What `dtrainer estimate` needs to run training steps without memory, and to count the memory that they would use.

`fake_tensors.py` runs the operations, and `memory_log.py` counts. `stand_ins.py` has what cannot run as it would in a
real job. `calls/estimate.py` puts them together.
"""
