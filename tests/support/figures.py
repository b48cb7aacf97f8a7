"""Figures that a test has checked, for docs/performance.md. tools/performance.py collects them from its output."""

import json


def publish(region, row, cells):
    print("figures:", json.dumps({"region": region, "row": row, "cells": cells}))
