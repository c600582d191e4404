"""What other pytest plugins need in order to be right with ranks. Only installed ones cost."""
