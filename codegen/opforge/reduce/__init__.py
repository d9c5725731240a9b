"""How accumulations that collide are kept apart: the choice, and each strategy."""
