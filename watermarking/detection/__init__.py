"""Testing a suspect for a mark. The entry point is `detector.Detector`."""
