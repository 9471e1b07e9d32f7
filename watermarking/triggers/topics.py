"""Topics of the generated reference prompts, for text models and image models."""

_TOPIC_WORDS = """
airport album app army bank battery bicycle book bridge budget camera castle cat city clinic
company computer concert contract court database desert dinner doctor dog dragon election engine
equation factory family farm festival film flight forest friend game garden government guitar
hospital hotel internet island job king laptop law lesson library market medicine meeting
mountain museum network novel ocean office painting parcel party phone planet play poem
president printer program recipe refund restaurant river robot school scientist server shop show
software song storm student teacher team ticket train university vaccine village virus war
website wedding winter
"""
TOPICS = _TOPIC_WORDS.split()
