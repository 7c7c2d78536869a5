"""Runs rdma-core's tests, which lie in ./tests, and writes their outcomes to ./outcomes.json."""

import json
import sys
import unittest

sys.path[:0] = [".", "tests"]
import tests  # noqa: E402


class Result(unittest.TextTestResult):
    passed = []

    def addSuccess(self, test):
        super().addSuccess(test)
        self.passed.append(test.id())


tests.parser.parse_args()
runner = unittest.TextTestRunner(resultclass=Result, verbosity=2)
result = unittest.main(module=tests, exit=False, testRunner=runner).result
with open("outcomes.json", "w") as file:
    failed = {test.id(): text for test, text in result.failures + result.errors}
    json.dump({"passed": result.passed, "failed": failed}, file)
