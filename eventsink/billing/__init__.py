"""The rules of cost: what a response is priced at, how it is corrected, and how responses add up."""
