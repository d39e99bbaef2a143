"""`watch` and `verify`: whether a policy held, judged from the ops that really ran."""
