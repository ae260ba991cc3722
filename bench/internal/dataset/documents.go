package dataset

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	goyaml "go.yaml.in/yaml/v2"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"sigs.k8s.io/yaml"
)

// documents returns each document of a JSON or YAML stream, as JSON. The decoder of apimachinery will not do:
// it drops all but one of several YAML documents that no line of dashes separates.
func documents(content []byte) ([]json.RawMessage, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	if err != nil {
		return nil, err
	}
	found, jsonErr := jsonDocuments(text)
	if jsonErr == nil {
		return found, nil
	}
	found, err = yamlDocuments(text)
	if start := bytes.TrimSpace(text); err != nil && bytes.IndexAny(start, "{[") == 0 {
		return nil, jsonErr
	}
	return found, err
}

func jsonDocuments(text []byte) (found []json.RawMessage, _ error) {
	for decoder := json.NewDecoder(bytes.NewReader(text)); ; {
		var document json.RawMessage
		err := decoder.Decode(&document)
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			return nil, fmt.Errorf("line %d: %w", 1+bytes.Count(text[:syntax.Offset], []byte("\n")), err)
		} else if errors.Is(err, io.EOF) {
			return found, nil
		} else if err != nil {
			return nil, err
		}
		found = append(found, document)
	}
}

func yamlDocuments(text []byte) (found []json.RawMessage, _ error) {
	decoder := goyaml.NewDecoder(bytes.NewReader(text))
	decoder.SetStrict(true)
	for {
		var value any
		err := decoder.Decode(&value)
		// Any value fits, so only a repeated key gives this error.
		if repeated, ok := errors.AsType[*goyaml.TypeError](err); ok {
			return nil, fmt.Errorf("%s; if one output was appended to another, put a line of --- between them", repeated.Errors[0])
		} else if errors.Is(err, io.EOF) {
			return found, nil
		} else if err != nil {
			return nil, err
		}
		document, err := goyaml.Marshal(value)
		if err == nil {
			document, err = yaml.YAMLToJSON(document)
		}
		if err != nil {
			return nil, err
		}
		found = append(found, document)
	}
}
