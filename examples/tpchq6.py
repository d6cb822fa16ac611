FIRST_DAY, LAST_DAY = 8766, 9131  # 1994, in days since 1970


def tpchq6(date, quantity, discount, price):
    """TPC-H query 6: the revenue lost to discounts of 5 to 7 per cent on one year's small orders."""
    revenue = 0
    for i in range(len(date)):
        if FIRST_DAY <= date[i] < LAST_DAY and 5 <= discount[i] <= 7 and quantity[i] < 24:
            revenue += price[i] * discount[i]
    return revenue
