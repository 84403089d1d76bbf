"""What the judge and a runner both run or exchange. The judge's copy is trusted, and a runner's is not."""
