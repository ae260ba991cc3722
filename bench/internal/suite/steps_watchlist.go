package suite

import "errors"

func firstClient(format string) func(*trial) error { return first(warmth{watch: true, format: format}) }

func moreClients(format string) func(*trial) error {
	return func(t *trial) error {
		kind := warmth{watch: true, format: format}
		want, err := t.warmUp(kind)
		if err != nil {
			return err
		}
		cpu, err := t.cpuOfReadAll(kind, t.many(5), want)
		return errors.Join(err, t.record(cpu, t.addedHeap()))
	}
}
