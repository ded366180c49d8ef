"""The audit's default prompts: short, varied, and each in need of a long answer."""

BUILT_IN_PROMPTS = (
    "A tank fills at 12 litres a minute and drains at 5. When does it hold 315? Show each step.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Why is the sky blue by day and red at sunset?",
    "Write the opening of a story about a lighthouse keeper who finds a letter.",
    "Solve 3x + 7 = 5x - 9 step by step, then check the answer.",
    "What is a database index, and when does one make things slower?",
    "Describe the causes of the French Revolution.",
    "Explique en français comment préparer une omelette.",
    "Two fair dice are rolled. Work out the probability that their sum is at least 9.",
    "Write a SQL query for each customer's latest order, and explain it.",
    "How do vaccines train the immune system?",
    "Draft a polite email that asks a landlord to repair the heating.",
    "Prove that the sum of two odd numbers is even.",
    "Find and fix the bug: def mean(xs): return sum(xs) / len(xs) + 1",
    "Compare renting a home with buying one.",
    "Ann is older than Bo, and Cy is younger than Bo. Who is youngest? Reason it out.",
)
