// Package dropin tests Crowsnest as a replacement for the stock cacher, inside whole API servers
// and over HTTP: under servers that others wrote, beside a stock server, and as an operator sees it.
package dropin
