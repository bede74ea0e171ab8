"""Several models on one port: the outer process, which hands each request to its model's worker.

A worker is the process that serves a single model, on a private socket. The records, the budgets
for state and the monitors stay here, and outlive it.

Thread: the event loop, and one for each of a worker's threads that calls `shared.py`.
May import: api and store, but nothing that loads llama.cpp.
"""
