"""The rules of labelling, for any client: proposals, corrections, submissions, the queue and training."""
