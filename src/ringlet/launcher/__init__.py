"""`ringlet.launch`: a pipeline on many ranks, called from one ordinary process, their owner.

Note [Messages]
Every rank gets the same messages in the same order, and only rank 0 answers. A rank reads them in
two places: between requests, and while a callback runs in the owner. So a message that is waiting
during a step can only mean that the owner has left the request. Rank 0 looks for one after each
step, and tells its peers. The owner needn't wait for that: its next request queues behind the
cancel, and what still comes for the old one is dropped by its number.
"""
