package clients

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	"k8s.io/client-go/rest"
)

// sequence is the log of the pod seq-LAST.
func sequence(last int) []byte {
	var log []byte
	for number := 1; number <= last; number++ {
		log = fmt.Appendln(log, number)
	}
	return log
}

// TestWebSocketLogs reads logs as web consoles do. A lost tail gives no error, so it compares bytes.
func TestWebSocketLogs(t *testing.T) {
	const longLog = 165669
	reads := must(strconv.Atoi(os.Getenv("READS")))
	config, _ := admin()
	dialer := websocket.Dialer{TLSClientConfig: must(rest.TLSConfigFor(config)), Subprotocols: []string{"binary.k8s.io"}}
	pods := strings.Replace(config.Host, "https", "wss", 1) + "/api/v1/namespaces/default/pods/"
	long, whole := sequence(longLog), 0
	for read := range reads {
		// The sizes rise by equal factors from 1 byte to 1 MiB.
		size := int(math.Exp2(20 * float64(read) / float64(reads-1)))
		path, wanted := fmt.Sprintf("seq-%d/log?limitBytes=%d", longLog, size), long[:size]
		// Some logs end by themselves, and not at a limit.
		if read%100 == 1 {
			path, wanted = fmt.Sprintf("seq-%d/log", longLog), long
		} else if read%4 == 1 {
			path, wanted = "seq-1/log", sequence(1)
		}
		if bytes.Equal(readAll(t, dialer, pods+path), wanted) {
			whole++
		}
	}
	fmt.Printf("note: %d of %d whole\n", whole, reads)
	if whole != reads {
		t.Fail()
	}
}

func readAll(t *testing.T, dialer websocket.Dialer, url string) (log []byte) {
	socket, _, err := dialer.Dial(url, nil)
	if err != nil {
		t.Fatal(url, err)
	}
	defer socket.Close()
	socket.SetReadDeadline(time.Now().Add(30 * time.Second))
	for {
		_, message, err := socket.ReadMessage()
		if err != nil {
			return log
		}
		log = append(log, message...)
	}
}
