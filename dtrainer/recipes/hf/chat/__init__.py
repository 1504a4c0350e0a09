"""Turns a record into the sequences that a chat model trains on. Three rules decide them, for every chat template:

1. Before each answer, the model sees what it will see at inference: the template's rendering of the earlier messages,
   with its generation prompt.
2. Everything that the assistant generates has a loss: its reasoning, its text, its tool calls, and the token that stops
   it. Nothing else has one.
3. Where a template rewrites earlier turns, one sequence cannot keep both rules, and the conversation is split.

A record passes through these files in order:

- `layouts.py` reads it as a `Conversation`, whichever of the usual layouts it has. `messages.py` and
  `tools.py` read its parts, and `pairs.py` reads a record of preferences as two conversations.
- `dialect.py` writes each message in the form that the template understands.
- `turns.py` finds the prompt and the answer of one turn, and `endings.py` the token that stops it.
- `passages.py` joins the turns into as few texts as the rules allow.
- `encoder.py` tokenizes those.

The resulting tokens are part of the recipe format.
"""
