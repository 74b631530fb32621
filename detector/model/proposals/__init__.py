"""The first stage, which proposes boxes: an RPN, or a dense detector."""
