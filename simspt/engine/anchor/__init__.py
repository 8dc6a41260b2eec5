"""What a recording shows: the machine that it ran on, and who waited for whom.

Each rule raises `ready`, the moment at which a call had all that it awaited. What is left of the
call after that is its own cost. All before it was waiting, which replay works out anew.
"""
