"""What does sparsity cost in accuracy?"""
