def sum_to(last):
    return sum(range(last))
