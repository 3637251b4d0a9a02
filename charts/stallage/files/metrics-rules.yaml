# The rules of a scraper that also gets the series that name an Account.
- nonResourceURLs: [/metrics]
  verbs: [get]
