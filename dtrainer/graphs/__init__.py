"""Replays a step method, with its backward pass, as a CUDA graph.

A replay launches all of a pass's kernels at once, and runs no Python. So a step that depends on Python's state would be
frozen in silence, and a capture that fails can leave CUDA unusable. Each shape of batch therefore goes through this:

    1st batch    runs eagerly, which fills the model's lazy caches
    2nd batch    is rehearsed, and then runs eagerly
    3rd batch    is rehearsed; if the two rehearsals agree, it is captured, compared with eager runs, and replayed
    later ones   are replayed, if nothing has changed that the rehearsal read

A rehearsal is an extra run of the step that is watched, and then undone. It stops at the first thing that a replay
could not repeat. Every pass that counts is thus an ordinary eager one, or a replay that has given the same result.

    step_graphs.py    that schedule, and the ways back to eager steps
    rehearsal.py      one rehearsal, watched by `python_calls.py`, `python_state.py` and `operations.py`
    objects.py        where each kind of Python object has its state
    graph.py          one graph: its capture, its comparison and its replay
    step.py           the run that all of those share
    later.py          logs and torchmetrics updates, which are made after the replay
    gradients.py      the tensors to which graphs add their gradients
"""
