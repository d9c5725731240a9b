"""The base of the writers of random kernels."""


class RandomWriter:
    def __init__(self, draw):
        self.draw, self.count = draw, 0

    def pick(self, *options):
        return self.draw.choice(options)

    def chance(self, odds):
        return self.draw.random() < odds

    def fresh(self, stem):
        self.count += 1
        return f"{stem}{self.count}"
