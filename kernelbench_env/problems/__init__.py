"""Problems: the record, its sources, selection and the train/eval split."""
