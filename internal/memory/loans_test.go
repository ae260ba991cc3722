package memory

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crowsnest/crowsnest/internal/expect"
)

const room = 100

// grow returns a function that says whether the loan has grown by now.
func grow(loan *Loan, bytes int64) func() bool {
	granted, _ := loan.Grow(bytes)
	return func() bool {
		select {
		case <-granted:
			return true
		default:
			return granted == nil
		}
	}
}

func TestLoansRunTogetherOrInTurn(t *testing.T) {
	loans := NewBudget(room * loanShare).Loans()
	fits, huge, second, third := loans.Open(""), loans.Open(""), loans.Open(""), loans.Open("")
	expect.Equal(t, "one that fits", grow(fits, FreeLoan+room-1)(), true)
	expect.Equal(t, "one of any size", grow(huge, 1<<40)(), true)
	secondHasIt, thirdHasIt := grow(second, 1<<30), grow(third, 1<<30)
	expect.Equal(t, "a small one, past those that wait", grow(loans.Open(""), FreeLoan)(), true)
	expect.Equal(t, "more for the one whose turn it is", grow(huge, 1<<40)(), true)
	middlingHasIt := grow(loans.Open(""), FreeLoan+2)
	expect.Equal(t, "before any has ended", []bool{secondHasIt(), thirdHasIt(), middlingHasIt()}, []bool{false, false, false})

	fits.End()
	expect.Equal(t, "once there is room", []bool{secondHasIt(), thirdHasIt(), middlingHasIt()}, []bool{false, false, true})
	huge.End()
	huge.End()
	expect.Equal(t, "once the turn has passed", []bool{secondHasIt(), thirdHasIt()}, []bool{true, false})
	second.End()
	expect.Equal(t, "in the end", thirdHasIt(), true)
}

func TestLoansThatGrowBitByBitAllFinish(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		loans := NewBudget(room * loanShare).Loans()
		var requests sync.WaitGroup
		for range 10 {
			requests.Go(func() {
				loan := loans.Open("")
				defer loan.End()
				for bytes := int64(FreeLoan); loan.held < FreeLoan+2*room; bytes = 7 {
					if granted, done := loan.Grow(bytes); granted != nil {
						<-granted
						done()
					}
					time.Sleep(time.Second)
				}
			})
		}
		requests.Wait()
		expect.Equal(t, "the room afterwards", loans.room, room)
		expect.Equal(t, "the turn is free", loans.unbounded == nil, true)
	})
}

func TestARequestThatHasEndedTakesNoTurn(t *testing.T) {
	loans := NewBudget(0).Loans()
	first, gaveUp, ended := loans.Open(""), loans.Open(""), loans.Open("")
	grow(first, 1<<30)
	_, done := gaveUp.Grow(1 << 30)
	done()
	ended.End()
	first.End()
	grow(ended, 1<<30) // as a scan that has outlived its request does
	expect.Equal(t, "the next", grow(loans.Open(""), 1<<30)(), true)
}

func TestOneUsersQueueDoesNotHoldUpAnother(t *testing.T) {
	loans := NewBudget(0).Loans()
	first := loans.Open("greedy")
	grow(first, 1<<30)
	greedyHasIt, otherHasIt := grow(loans.Open("greedy"), 1<<30), grow(loans.Open("other"), 1<<30)
	first.End()
	expect.Equal(t, "who has the turn", []bool{greedyHasIt(), otherHasIt()}, []bool{false, true})
}

func TestWhatALoanGivesBackGoesToThoseWhoWait(t *testing.T) {
	loans := NewBudget(room * loanShare).Loans()
	grow(loans.Open(""), 1<<30)
	scan := loans.Open("")
	expect.Equal(t, "tries", []bool{scan.TryGrow(FreeLoan + room), scan.TryGrow(1)}, []bool{true, false})
	otherHasIt := grow(loans.Open(""), FreeLoan+room)
	scan.Shrink(FreeLoan + room)
	expect.Equal(t, "afterwards", []bool{otherHasIt(), scan.Bounded()}, []bool{true, false})
}
