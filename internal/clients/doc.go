// Package clients tells an operator who is loading a server. [Table.Filter] counts the lists, watches
// and writes that pass it, [Table.Heaviest] reports them, and a [RefusalLog] names those who get 429.
//
// # Bounds
//
// A client chooses its user agent and the resource in its URL, and one party can have many users. So
// the table has a fixed number of places, on two levels: users, and under each user its uses, which
// are pairs of a user agent and a resource. Whatever a user makes up competes only with that user's
// other uses, and still adds to the user's total.
//
// On either level, a newcomer takes the place of the lightest and inherits its weight, as in the
// Space-Saving algorithm of Metwally, Agrawal and El Abbadi. Of n places, a flood of newcomers thus
// cannot take that of anyone who has more than 1/n of the weight. The weight only decides who
// stays: what is reported was really counted, and can be too low but never too high.
package clients
