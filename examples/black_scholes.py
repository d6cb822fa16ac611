import math

import numpy as np


def normal_cdf(x):
    return 0.5 * (1.0 + math.erf(x * math.sqrt(0.5)))


def black_scholes(spot, strike, years, rate: float, volatility: float):
    """The price of each European call."""
    price = np.zeros(len(spot))
    for i in range(len(spot)):
        spread = volatility * math.sqrt(years[i])
        d1 = (math.log(spot[i] / strike[i]) + rate * years[i]) / spread + 0.5 * spread
        price[i] = spot[i] * normal_cdf(d1) - strike[i] * math.exp(-rate * years[i]) * normal_cdf(d1 - spread)
    return price
