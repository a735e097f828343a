"""Which of these helps my model?"""
