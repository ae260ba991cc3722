package suite

func afterFill(t *trial) error { return t.record(t.fill.wall, t.addedHeap()) }

// ingest gives each object a status update, in a revision of its own.
func ingest(t *trial) error {
	if err := t.ask("PrepareStatusUpdate", t.Dataset, nil); err != nil {
		return err
	}
	n := t.Dataset.Objects
	c, err := t.measure("", func() error {
		_, err := t.write(Writes{Indexes: sequence(n, n)})
		return err
	})
	if err != nil {
		return err
	}
	return t.record(c.cpu/float64(n), t.addedHeap())
}
