def score(prompt, text, answer):
    return sum(map(text.count, "aeiou" + answer)) + len(text) % 2
