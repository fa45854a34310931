"""The state of one attempt at one message. Nothing here knows the scheduler."""
