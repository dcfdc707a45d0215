"""What the tests share. It holds no tests."""
