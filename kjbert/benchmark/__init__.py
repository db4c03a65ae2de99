"""`kjbert bench`: one harness, and the suites that it runs to time kjbert beside other programs."""
