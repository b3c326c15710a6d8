def treats_rows_alone(node): return True
