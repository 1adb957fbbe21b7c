"""Records what autograd did, and turns it into findings."""
