"""`LanguageLab`: what each remedy buys a small language model, and a plan for a budget."""
