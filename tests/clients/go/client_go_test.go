package clients

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/transport/spdy"
)

func TestClientGo(t *testing.T) {
	config, client := admin()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	web := func(rest string) *url.URL {
		return must(url.Parse(config.Host + "/api/v1/namespaces/default/pods/web/" + rest))
	}
	expect := func(t *testing.T, got, wanted string) {
		if !strings.HasPrefix(got, wanted) {
			t.Errorf("got %q, wanted %q", got, wanted)
		}
	}

	t.Run("logs", func(t *testing.T) {
		expect(t, string(must(client.Pods("default").GetLogs("web", &core.PodLogOptions{}).DoRaw(ctx))), "hello from edge-a\n")
	})
	for _, protocol := range []string{"spdy", "websocket"} {
		executor := func(target *url.URL) remotecommand.Executor {
			if protocol == "spdy" {
				return must(remotecommand.NewSPDYExecutor(config, "POST", target))
			}
			return must(remotecommand.NewWebSocketExecutor(config, "GET", target.String()))
		}
		t.Run("exec over "+protocol, func(t *testing.T) {
			var stdout bytes.Buffer
			streams := remotecommand.StreamOptions{Stdin: strings.NewReader("ping"), Stdout: &stdout}
			if err := executor(web("exec?command=cat&stdin=1&stdout=1")).StreamWithContext(ctx, streams); err != nil {
				t.Fatal(err)
			}
			expect(t, stdout.String(), "ping")
		})
		t.Run("attach over "+protocol, func(t *testing.T) {
			expect(t, echoOfAttach(ctx, executor(web("attach?stdin=1&stdout=1"))), "attached\n")
		})
		t.Run("port-forward over "+protocol, func(t *testing.T) {
			expect(t, pageThrough(config, protocol, web("portforward"), 8080), "page from edge-a\n")
		})
	}
}

// echoOfAttach writes a line to a container that runs cat, and returns the first line that comes back.
func echoOfAttach(ctx context.Context, executor remotecommand.Executor) string {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stdin, typed := io.Pipe()
	printed, stdout := io.Pipe()
	go func() {
		stdout.CloseWithError(executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdin: stdin, Stdout: stdout}))
	}()
	// The runtime joins stdin before stdout, so an immediate echo could be missed.
	time.AfterFunc(500*time.Millisecond, func() { io.WriteString(typed, "attached\n") })
	line, err := bufio.NewReader(printed).ReadString('\n')
	if err != nil {
		return err.Error()
	}
	return line
}

// pageThrough fetches a page through a port-forward, and returns it or the stage that failed.
func pageThrough(config *rest.Config, protocol string, target *url.URL, port int) string {
	transport, upgrader, err := spdy.RoundTripperFor(config)
	dialer := spdy.NewDialer(upgrader, &http.Client{Transport: must(transport, err)}, "POST", target)
	if protocol == "websocket" {
		dialer = must(portforward.NewSPDYOverWebsocketDialer(target, config))
	}
	stop, ready, ended := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	defer close(stop)
	forwarder := must(portforward.New(dialer, []string{fmt.Sprint(":", port)}, stop, ready, io.Discard, io.Discard))
	go func() { ended <- forwarder.ForwardPorts() }()
	select {
	case err := <-ended:
		return fmt.Sprint("no forward: ", err)
	case <-ready:
	}
	response, err := (&http.Client{Timeout: 10 * time.Second}).Get(fmt.Sprintf("http://127.0.0.1:%d/", must(forwarder.GetPorts())[0].Local))
	if err != nil {
		return "no page"
	}
	defer response.Body.Close()
	return string(must(io.ReadAll(response.Body)))
}
